"""The recurrences of gated delta nets and of Mamba2."""
