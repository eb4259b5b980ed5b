site_name: compolens
site_description: Does a neural network solve its task by composing parts?
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - hosts.md
  - subnetworks.md
  - structural-test.md
  - language-study.md
  - vision-study.md
  - hooked-resnet.md
  - concepts.md
  - neurons.md
  - neuron-studies.md
  - syntax-labels.md
  - scrubbers.md
  - causal-test.md
  - syntax-study.md
  - recovery.md
  - meta-learners.md
  - in-context.md
  - hypernetwork-studies.md
  - latent-support.md
  - sprites-study.md
  - scale.md
  - saved-format.md
  - performance.md
  - api.md
markdown_extensions:
  - tables
  - fenced_code
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            members_order: source
