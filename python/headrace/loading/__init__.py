"""From a name or a folder to a built model and the places where its weights rest."""
