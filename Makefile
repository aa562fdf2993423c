# Builds and installs for the server of PG_CONFIG. `pgxn install` runs `make` and then `make install`.
# Building needs Rust, libclang and the server's headers. Installing needs none, so it works under sudo.

PG_CONFIG ?= pg_config
# Not taken from the environment, which sudo drops.
target_dir = target
# Or debug.
PROFILE = release

pkglibdir = $(shell "$(PG_CONFIG)" --pkglibdir)
extensiondir = $(shell "$(PG_CONFIG)" --sharedir)/extension
major = $(shell "$(PG_CONFIG)" --version | grep -oE '[0-9]+' | head -n 1)
version = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

.PHONY: all install uninstall
.NOTPARALLEL:

all:
	@grep -q '^pg$(major) =' Cargo.toml || { echo "bulkheap does not support the server of $(PG_CONFIG)." >&2; exit 1; }
	PGRX_PG_CONFIG_PATH=$$(command -v "$(PG_CONFIG)") \
		cargo build --locked --lib --target-dir "$(target_dir)" --profile $(PROFILE:debug=dev) \
		--no-default-features --features pg$(major)

install:
	install -D -m 644 "$(target_dir)/$(PROFILE)/libbulkheap.so" "$(DESTDIR)$(pkglibdir)/bulkheap.so"
	install -D -m 644 src/sql_api/objects.sql "$(DESTDIR)$(extensiondir)/bulkheap--$(version).sql"
	install -m 644 sql/bulkheap--*--*.sql "$(DESTDIR)$(extensiondir)"
	sed 's/@CARGO_VERSION@/$(version)/' bulkheap.control | install -m 644 /dev/stdin "$(DESTDIR)$(extensiondir)/bulkheap.control"

uninstall:
	rm -f "$(DESTDIR)$(pkglibdir)/bulkheap.so" "$(DESTDIR)$(extensiondir)/bulkheap.control" "$(DESTDIR)$(extensiondir)"/bulkheap--*.sql
