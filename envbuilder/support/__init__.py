"""What every part uses: errors, files, the cache, processes, progress and templates."""
