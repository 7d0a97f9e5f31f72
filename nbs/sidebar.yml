website:
  sidebar:
    collapse-level: 1
    search: true
    contents:
      - index.ipynb
      - guides/start.ipynb
      - tutorials/own_cohort.ipynb
      - guides/cohort.ipynb
      - guides/instruments.ipynb
      - guides/regions.ipynb
      - guides/spectra.ipynb
      - guides/splits.ipynb
      - guides/verdict.ipynb
      - guides/patients.ipynb
      - guides/inspect.ipynb
      - guides/explorer.ipynb
      - guides/deployment.ipynb
      - guides/bands.ipynb
      - guides/compare.ipynb
      - guides/figures.ipynb
      - guides/notebooks.ipynb
      - guides/study.ipynb
      - guides/methods.ipynb
      - guides/results.ipynb
      - guides/claims.ipynb
      - guides/settings.ipynb
      - guides/reference.ipynb
      - guides/tables.ipynb
      - guides/formats.ipynb
      - guides/departures.ipynb
      - guides/performance.ipynb
      - guides/architecture.ipynb
      - section: The paper's sections
        contents:
          - 01_data.ipynb
          - 02_baseline.ipynb
          - 03_virtual_staining.ipynb
          - 04_cue_manipulation.ipynb
          - 05_overfitting.ipynb
          - 06_dimensionality.ipynb
          - 07_localization.ipynb
          - 08_uncertainty.ipynb
          - 09_robust_methods.ipynb
          - 10_fusion.ipynb
      - section: Source
        contents:
          - cli.ipynb
          - section: subcommands
            contents: subcommands/*
          - section: commands
            contents: commands/*
          - section: scheduling
            contents: scheduling/*
          - section: widgets
            contents: widgets/*
          - section: inference
            contents: inference/*
          - section: reporting
            contents: reporting/*
          - section: sections
            contents: sections/*
          - section: diagnosis
            contents: diagnosis/*
          - section: plotting
            contents: plotting/*
          - section: evaluation
            contents: evaluation/*
          - section: methods
            contents: methods/*
          - section: measures
            contents: measures/*
          - section: training
            contents: training/*
          - section: models
            contents: models/*
          - section: ingestion
            contents: ingestion/*
          - section: synthetic
            contents: synthetic/*
          - section: datasets
            contents: datasets/*
          - config.ipynb
          - section: preprocessing
            contents: preprocessing/*
          - section: imaging
            contents: imaging/*
          - section: imaging/readers
            contents: imaging/readers/*
          - stats.ipynb
          - section: utils
            contents: utils/*
          - testing.ipynb
