"""`python -m schedload_agent._gpus [SECONDS]` prints the GPU fields that would be reported."""

from schedload_agent._collectors.gpus import main

if __name__ == "__main__":
    main()
