.PHONY: notebooks notebooks-refresh

# Runs every notebook, and fails on an error or a warning. The second target also stores the new outputs.
notebooks: build $(VENV)/.dev
	$(BIN)/python notebooks/run.py

notebooks-refresh: build $(VENV)/.dev
	$(BIN)/python notebooks/run.py --write
