"""Every copy, hook and swap of a module. Nothing here alters the user's own model."""
