"""Reproductions of the figures of Hempel et al. (2021) and Gerber et al. (2018).

Each module defines `Parameters` and ``run(parameters, output_directory)``, which writes ``figure.png`` and returns
the results as JSON values.
"""
