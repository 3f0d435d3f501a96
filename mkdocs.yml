site_name: advjury
use_directory_urls: false  # so that the pages also open from disk
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # web fonts would be loaded from another host
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - how-to/guard-my-model.md
      - how-to/deploy.md
      - how-to/evaluate-a-detector.md
      - how-to/attack-a-model.md
      - how-to/reproduce-a-paper.md
      - how-to/run-on-a-cluster.md
  - Reference:
      - reference/glossary.md
      - reference/commands.md
      - reference/settings.md
      - reference/classes.md
      - reference/models-and-data.md
      - reference/guard.md
      - reference/service.md
      - reference/detectors.md
      - reference/attacks.md
      - reference/adaptive-attacks.md
      - reference/saved-attacks.md
      - reference/score-files.md
      - reference/methods.md
      - reference/experiments.md
      - reference/runs.md
      - reference/report.md
      - reference/lightning.md
      - reference/gpu.md
  - Results: results.md
  - Changelog: CHANGELOG.md
  - Architecture: architecture.md
