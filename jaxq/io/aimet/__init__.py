"""AIMET's `.encodings` files, and the pair of files that Qualcomm's converter takes."""
