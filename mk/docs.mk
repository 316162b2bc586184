# The manual. Building it needs Doxygen, and checks every link within the repository.

.PHONY: docs test-docs

# --fresh-env, because a page that has not changed may link to one that has.
docs: build $(VENV)/.extra-docs $(VENV)/.extra-torch ## Build the manual: build/docs/html/docs/index.html
	mkdir -p build/docs
	doxygen docs/Doxyfile
	sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs \
	    --doctree-dir build/docs/doctrees . build/docs/html

test-docs: docs $(VENV)/.extra-test ## Run the manual's programs, and check its reference
	python -m pytest tests/docs $(ARGS)
