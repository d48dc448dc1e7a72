#!/bin/bash
# The driver of a study whose workers are separate jobs: sbatch many-nodes.sbatch STUDY/pipeline.toml
# The pipeline file needs a [cluster] section like that of cluster.toml, beside this script.
#SBATCH --job-name=distmarkov-driver
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# With exec, Slurm's signal at the time limit reaches distmarkov, which cancels its workers' jobs.
exec distmarkov run "${1:?usage: sbatch many-nodes.sbatch PIPELINE.toml}"
