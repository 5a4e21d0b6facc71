"""The one filter between a project's text and the model, for both agents."""
