"""A folder of config.json and safetensors."""
