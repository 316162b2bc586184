from guest import card_on_another_fabric, cards_on_a_cable  # noqa: F401
