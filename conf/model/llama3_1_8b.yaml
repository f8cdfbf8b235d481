# Gated on the hub: accept the licence there, and log in.
name: llama3_1_8b
path: meta-llama/Llama-3.1-8B-Instruct
