# The hooks use the tools in .venv, so they check exactly what CI does.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        pass_filenames: false
        types: [python]
