# From the project's root:  micromamba create -f environment.yml   (or: conda env create -f environment.yml)
name: neurocogmap
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - make
  - quarto  # for make docs
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
