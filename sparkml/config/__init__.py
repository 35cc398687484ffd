"""Config files: a YAML section for each verb, with that verb's options as its keys."""
