- id: oomcheck
  name: oomcheck
  description: Check that training jobs fit their GPU, with the oomcheck in the project's own environment.
    A check with doubts fails, unless args has --allow-doubts.
  entry: oomcheck run
  language: system
  files: '(^|[/.])oomcheck\.ya?ml$'
  require_serial: true

- id: oomcheck-isolated
  name: oomcheck
  description: The same in an environment of its own. List what the model imports under additional_dependencies.
  entry: oomcheck run
  language: python
  files: '(^|[/.])oomcheck\.ya?ml$'
  require_serial: true
