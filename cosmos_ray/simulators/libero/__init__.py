"""LIBERO's five suites. Only `simulator` may be imported before `loading.load` has run."""
