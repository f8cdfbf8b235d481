"""An APR v2 file, the format of aprender. It takes its types, names and tokenizer from GGUF."""
