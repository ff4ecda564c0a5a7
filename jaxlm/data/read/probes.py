from jaxlm.data.read.tasks import is_task, parse  # noqa: F401  SHIM
