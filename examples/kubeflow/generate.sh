#!/bin/sh
# Writes the manifests in this folder, or in the one given. Run it from the project's root.
set -e
out=${1:-examples/kubeflow}

# A torch script on two nodes. Four pods tokenize the download to a claim.
prebake kubeflow data/ --seq-len 1024 --name alpaca -o "$out/torch.yaml" \
  --dataset-uri hf://tatsu-lab/alpaca --model-uri hf://HuggingFaceTB/SmolLM2-135M-Instruct \
  --image registry.example.com/prebake:1 --parts 4 \
  --trainer-image registry.example.com/trainer:1 --script /app/train.py --args='--steps 100' --nodes 2 --gpus 8

# torchtune, with a gated model.
prebake kubeflow data/ --name alpaca-llama -o "$out/torchtune.yaml" --secret hub \
  --dataset-uri hf://tatsu-lab/alpaca --model-uri hf://meta-llama/Llama-3.2-1B-Instruct \
  --image registry.example.com/prebake:1 \
  --trainer-image registry.example.com/torchtune:1 --torchtune full_finetune_distributed llama3_2/1B_full --gpus 2 \
  --args='tokenizer.path=/workspace/model/original/tokenizer.model'

# From a bucket to a bucket: no download and no claim.
prebake kubeflow 's3://corpus/web/*.parquet' --tokenizer openai-community/gpt2 --unit-size 64MiB --shuffle-window 10GB \
  --name web -o "$out/bucket.yaml" --tokens s3://corpus/tokens/web --secret corpus \
  --image registry.example.com/prebake:1 --parts 32 --cpus 8 --memory 16Gi \
  --trainer-image registry.example.com/trainer:1 --script /app/train.py --nodes 16 --gpus 8
