"""Data configs of fms-hf-tuning, translated to recipes. Internal: a config is passed wherever a recipe is."""
