"""How a family of models reads a conversation, and writes its reasoning and its tool calls.

    conversation ─► fitting.py ─► the chat template ─► prompt
                       ▲
                  abilities.py asks the template what it can take

    the model's text ─► reader.py ─► reasoning, text and calls

syntaxes.py and reasoning.py have a row for each family. Nothing here knows a wire protocol.
"""
