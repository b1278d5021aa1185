# `make docs` builds this. hooks.py adds the front page, the navigation and the reference.
site_name: Perdure
docs_dir: ../docs
site_dir: ../build/docs
strict: true
hooks: [hooks.py]
plugins: [search]

theme:
  name: material
  custom_dir: theme
  font: false # they would come from another origin
  logo: logo.svg
  favicon: logo.svg
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: white
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: black

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
