#!/bin/bash
# A whole study on the cores of one node, with no Dask server: sbatch one-node.sbatch STUDY/pipeline.toml
# distmarkov sizes its work from the cores and the memory that Slurm grants.
#SBATCH --job-name=distmarkov
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=2G
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# With exec, Slurm's signal at the time limit reaches distmarkov, and the next run resumes from finished work.
exec distmarkov run "${1:?usage: sbatch one-node.sbatch PIPELINE.toml}"
