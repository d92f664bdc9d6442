import gin


def build_in_plain_gin(config):
    """The macro `optimizer`, as a program that does not use `load` gets it."""
    gin.clear_config()
    gin.parse_config(config)
    gin.finalize()
    return gin.get_configurable("optimizer/gin.macro")()
