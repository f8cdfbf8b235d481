name: quality
