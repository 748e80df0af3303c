"""EC2's platforms, which it spells one way on a reservation and two other ways on an instance."""

LINUX = "Linux/UNIX"
WINDOWS = "Windows"

_RHEL = "Red Hat Enterprise Linux"
_SPELLINGS = (
    # An instance's UsageOperation and PlatformDetails, and the InstancePlatform of a reservation that takes it.
    ("RunInstances", LINUX, LINUX),
    ("RunInstances:00g0", "Red Hat BYOL Linux", LINUX),
    ("RunInstances:0010", _RHEL, _RHEL),
    ("RunInstances:1010", f"{_RHEL} with HA", "RHEL with HA"),
    ("RunInstances:1014", f"{_RHEL} with SQL Server Standard and HA", "RHEL with HA and SQL Server Standard"),
    ("RunInstances:1110", f"{_RHEL} with SQL Server Enterprise and HA", "RHEL with HA and SQL Server Enterprise"),
    ("RunInstances:0014", f"{_RHEL} with SQL Server Standard", "RHEL with SQL Server Standard"),
    ("RunInstances:0210", f"{_RHEL} with SQL Server Web", "RHEL with SQL Server Web"),
    ("RunInstances:0110", f"{_RHEL} with SQL Server Enterprise", "RHEL with SQL Server Enterprise"),
    ("RunInstances:0004", "SQL Server Standard", "Linux with SQL Server Standard"),
    ("RunInstances:0200", "SQL Server Web", "Linux with SQL Server Web"),
    ("RunInstances:0100", "SQL Server Enterprise", "Linux with SQL Server Enterprise"),
    ("RunInstances:000g", "SUSE Linux", "SUSE Linux"),
    ("RunInstances:0g00", "Ubuntu Pro", "Ubuntu Pro"),
    ("RunInstances:0002", WINDOWS, WINDOWS),
    ("RunInstances:0800", "Windows BYOL", "Windows BYOL"),  # No reservation has this platform.
    ("RunInstances:0006", "Windows with SQL Server Standard", "Windows with SQL Server Standard"),
    ("RunInstances:0202", "Windows with SQL Server Web", "Windows with SQL Server Web"),
    ("RunInstances:0102", "Windows with SQL Server Enterprise", "Windows with SQL Server Enterprise"),
)
_BY_SPELLING = {spelling.lower(): spellings[-1] for spellings in _SPELLINGS for spelling in spellings}


def platform_of(details: str | None, usage_operation: str | None, family: str | None) -> str:
    """Return an instance's platform as a reservation spells it. One that is not known here keeps its own spelling.

    `family` is the instance's field Platform, which is `windows` or absent.
    """
    known = _BY_SPELLING.get((details or "").lower()) or _BY_SPELLING.get((usage_operation or "").lower())
    return known or details or usage_operation or (family.title() if family else LINUX)
