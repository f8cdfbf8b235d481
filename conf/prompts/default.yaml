# 16 prompts of chat, code, sums and other languages, with 64 new tokens each.
# Stored baselines rest on these texts: to change one, add a new suite.
name: default
max_new_tokens: 64
texts:
  - "Why does bread go stale faster in the fridge than on the counter?"
  - "Write a Python function that merges two sorted lists into one sorted list."
  - "A tank holds 240 litres and leaks 15 litres an hour. How much is left after 7 hours? Show your steps."
  - "Explique en quelques phrases pourquoi la mer est salée."
  - "Write a short email that asks my landlord to repair a dripping tap."
  - "Write an SQL query that lists the five customers with the most orders."
  - "What is 37 times 48? Work it out step by step."
  - "Nenne drei Dinge, die man auf eine lange Wanderung mitnehmen sollte."
  - "Tell a story about a lighthouse keeper who finds a locked box."
  - "What is wrong with this C code?\n\nint *make(void) {\n    int x = 3;\n    return &x;\n}"
  - "Solve 5x - 9 = 2x + 12 for x, and check the answer."
  - "¿Cómo se prepara una tortilla de patatas?"
  - "Summarize this in two sentences: The town council met on Tuesday to discuss the old bridge. Engineers said that repairs would take nine months and cost less than a new crossing. Shop owners feared losing trade while it was shut, so the council agreed to run a free ferry until the work is done."
  - "Give a JSON object that describes a book, with a title, a year and a list of topics."
  - "Two fair dice are rolled. What is the chance that they add up to 9?"
  - "请用几句话介绍一下长江。"
