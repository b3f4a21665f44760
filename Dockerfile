# The prepare step: CPUs only, no torch. For a Ray driver, add ray to EXTRAS.
FROM python:3.11-slim AS build
ARG EXTRAS=s3,gcs,http
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/prebake && /opt/prebake/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/prebake /opt/prebake
RUN useradd --uid 65532 --create-home prebake
ENV PATH=/opt/prebake/bin:$PATH
# A number, so that Kubernetes can check runAsNonRoot.
USER 65532
WORKDIR /home/prebake
ENTRYPOINT ["prebake"]
CMD ["--help"]
