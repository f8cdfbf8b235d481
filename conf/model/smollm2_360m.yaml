name: smollm2_360m
path: HuggingFaceTB/SmolLM2-360M-Instruct
