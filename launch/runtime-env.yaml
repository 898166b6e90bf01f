# What submit.sh sends with a job. Keep keys out of it: Ray shows it in the dashboard and in `ray job list`.
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "240" # to save a checkpoint; by default, `ray job stop` kills after 3 s

# Only the package, its recipes and the nightly job go up, since data and run folders may have any name.
excludes:
  - /*
  - "!/." # Ray matches the checkout itself under this name
  - "!/dist_iova"
  - "!/conf"
  - "!/launch"
  - /launch/*
  - "!/launch/nightly.py"
