from option_files import one_seeded_thread, options  # noqa: F401
