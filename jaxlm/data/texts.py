from jaxlm.data.splits import DataSplits as Texts  # noqa: F401  SHIM
