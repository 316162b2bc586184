# ZeRO, against the real DeepSpeed. If that is missing, these tests fail.

DEEPSPEED := deepspeed==0.20.4

.PHONY: test-deepspeed

test-deepspeed: build $(VENV)/.extra-test $(VENV)/.deepspeed ## Test DeepSpeed's ZeRO, exact and compressed
	python -m pytest tests/adapters/frameworks/test_deepspeed.py $(ARGS)

$(VENV)/.deepspeed: mk/deepspeed.mk | $(VENV)/.created
	$(PIP) $(ADAPTER_TORCH) $(DEEPSPEED)
	@touch $@
