"""The backward pass: a dump's gradients, judged by the same tests as its taps."""
