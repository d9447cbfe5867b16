"""Changes that cure a job which does not fit."""
