.PHONY: manual

# The manual as HTML in build/manual, with the API reference made from the docstrings. A warning fails it.
manual: $(VENV)/.dev
	PATH=$(BIN):$$PATH $(BIN)/mkdocs build
