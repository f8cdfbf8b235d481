"""Files and overrides -> typed settings. Hydra and OmegaConf go no deeper than this package."""
