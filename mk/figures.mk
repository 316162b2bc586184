# The measurements that the documentation publishes. bench/figures.py has the list.

FIGURES ?=

.PHONY: figures list-figures

figures: build $(VENV)/.extra-plot $(VENV)/.figures ## Measure again, as root, and rewrite docs/ [FIGURES="size_sweep accuracy"]
	python bench/figures.py $(FIGURES)

list-figures: ## List the figures, with their commands and durations
	@$(PYTHON) bench/figures.py --list $(FIGURES)

# PyTorch has Gloo. The rest are the models and data of the accuracy and convergence studies,
# and the baseline of the lossless codec.
$(VENV)/.figures: mk/figures.mk mk/adapters.mk | $(VENV)/.created
	$(PIP) $(ADAPTER_TORCH) $(filter transformers==%,$(TRAINERS)) scikit-image zstandard
	@touch $@
