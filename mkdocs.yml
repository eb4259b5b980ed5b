site_name: compolens
site_description: Does a neural network solve its task by composing parts?
docs_dir: docs/generated  # tutorials/pages.py fills it from docs/ and the notebooks
watch: [docs, tutorials]
use_directory_urls: false  # so that site/ opens from the disk
theme:
  name: material
  font: false # so that the site fetches nothing
  features: [navigation.sections, content.code.copy]
extra_css: [style.css]
hooks: [tutorials/pages.py]
nav:
  - Overview: index.md
  - The composition test: composition.md
  - Tutorials:
      - tutorials/01-tense-and-number.md
      - tutorials/02-the-ioi-circuit.md
      - tutorials/03-erase-syntax.md
      - tutorials/04-explain-language-neurons.md
      - tutorials/05-erase-and-explain-in-nnsight.md
      - tutorials/06-explain-a-resnet.md
      - tutorials/07-shape-and-colour.md
      - tutorials/08-recover-modules.md
      - tutorials/09-check-a-training-set.md
      - tutorials/10-negation-and-sentiment.md
      - tutorials/11-which-expert-is-which.md
  - Basics: [hosts.md, own-model.md, interventions.md, verdicts.md, results.md, hooked-resnet.md]
  - Subnetworks: [subnetworks.md, ranking.md, edges.md, paths.md, structural-test.md]
  - Syntax: [syntax-labels.md, scrubbers.md, causal-test.md]
  - Neurons: [concepts.md, neurons.md, checking-units.md]
  - Modules: [recovery.md, experts.md, meta-learners.md, in-context.md]
  - Support: [factors.md, latent-support.md]
  - Studies: [findings.md, demo.md, studies.md]
  - Reference: [architectures.md, scale.md, saved-format.md, performance.md, extending.md, api.md]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            heading_level: 3
            show_source: false
            members_order: source
            docstring_section_style: list
            separate_signature: true
