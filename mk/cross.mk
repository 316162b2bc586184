.PHONY: test-neon

test-neon: $(NEED_CMAKE) ## Check the NEON path bit for bit, under qemu-user unless this is aarch64
	JOBS=$(JOBS) tools/test-neon
