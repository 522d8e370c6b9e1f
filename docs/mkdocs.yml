# `make site` builds this.
site_name: refimpl
docs_dir: ../build/manual
site_dir: ../build/site
use_directory_urls: false
exclude_docs: |
  __pycache__
  /tests/*
  !/tests/defining/*.py
  !/tests/fixtures/vectors/manifest.json

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site

extra_css: [docs/site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - Tutorial: docs/tutorial.md
  - Jobs:
      - docs/validating.md
      - docs/oracle.md
      - docs/porting.md
      - docs/models.md
      - docs/grading.md
      - docs/optimizing.md
  - Going further:
      - docs/references.md
      - docs/defining.md
      - docs/ci.md
      - docs/scaling.md
      - docs/cookbook.md
      - docs/vectors.md
      - docs/dispatch.md
      - docs/benchmarks.md
  - How it works:
      - docs/verdict.md
      - docs/search.md
      - docs/glossary.md
  - Measurements:
      - docs/score.md
      - docs/speed.md
      - docs/pytorch.md
  - Reference:
      - docs/api.md
      - docs/commands.md
      - docs/operators.md
      - docs/formats.md
      - docs/specs.md
  - docs/contributing.md
