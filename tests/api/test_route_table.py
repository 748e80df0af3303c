from earmark.api.route_table import Backend, Entry, ModelRoute, RouteTable, table_in


def test_asking_for_its_endpoints_leaves_a_table_equal_to_its_stored_copy():
    """Or the controller would write it again."""
    entry = Entry(backends=[Backend(name="chat-1", host="edge", port=443, model="team/chat")])
    table = RouteTable(models=[ModelRoute(model="team/chat", entries=[entry])])
    stored = table.as_data()
    assert table.endpoints == {("team", "chat-1")}
    assert (table, table.as_data()) == (table_in({"data": stored}), stored)
