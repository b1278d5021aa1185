"""What all of the runtime uses: errors, argument checks, values, and blocking and async forms."""
