"""Physical Intelligence's π0.5, as lerobot, openpi and Transformers store it."""
