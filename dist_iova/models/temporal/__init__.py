"""The parts of the default model that read time, and the baselines that it is judged beside."""
