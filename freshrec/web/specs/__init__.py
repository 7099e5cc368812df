"""OpenAPI, AsyncAPI and JSON Schema documents, generated from the models that the code uses."""
