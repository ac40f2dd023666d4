"""The paper's experiment and its report. Its public face is the `cpfast study` command."""
