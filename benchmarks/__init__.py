"""Speed, memory and ablation measurements. See docs/performance.md and docs/results.md."""
