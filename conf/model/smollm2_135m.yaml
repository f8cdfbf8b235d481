name: smollm2_135m
path: HuggingFaceTB/SmolLM2-135M-Instruct
