"""Sphinx builds the manual into a site with these settings. Run `make docs`."""

project = html_title = "prebake"
extensions = ["myst_parser"]
myst_heading_anchors = 4  # the anchors that GitHub makes, so that one link works in both places
highlight_language = "text"
smartquotes = False  # it would turn the two hyphens of a flag into a dash

html_theme = "furo"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
html_use_index = False


def setup(app):
    """Links to the changelog lead to its page on the site."""

    def in_page(app, name, text):
        text[0] = text[0].replace("](../CHANGELOG.md", "](changelog.md")

    def in_readme(app, path, name, text):
        text[0] = text[0].replace("](CHANGELOG.md", "](docs/changelog.md")

    app.connect("source-read", in_page)
    app.connect("include-read", in_readme)
